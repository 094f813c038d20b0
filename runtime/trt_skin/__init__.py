"""Outline and classify skin lesions in dermoscopy images."""
