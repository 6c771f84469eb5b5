"""A small convolutional network on scikit-learn's handwritten digits, with costly augmentation."""

from examples.digits.classifier import DigitClassifier
from examples.digits.data import DigitsData

__all__ = ["DigitClassifier", "DigitsData"]
