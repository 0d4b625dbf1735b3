"""How good a trained tokenizer or model is, on labelled data that the user names."""
