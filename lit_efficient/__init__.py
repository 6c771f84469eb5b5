"""Efficient single-device training for unchanged LightningModules."""
