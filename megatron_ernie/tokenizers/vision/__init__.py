"""The tokenizer for images and video: pixels to features and to bits at several scales, and back."""
