"""Likelihoods, codes and imputations from a trained model."""
