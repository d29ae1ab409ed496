"""Softmax attention, on cuDNN where it can be and otherwise in blocks of queries."""
