"""The two moments of an optimizer step that every contender reports."""


class Observer:
    def gradients_ready(self) -> None:
        """The parameters hold the gradient that the optimizer is about to use."""

    def step_done(self) -> None:
        """The optimizer has stepped."""
