"""``SequencePacking``: blocks compute only real tokens, and the code around them sees the padded batch."""
