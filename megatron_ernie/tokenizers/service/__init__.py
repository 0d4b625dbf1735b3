"""Media tokenizers as gRPC services, and the trainer's client for them."""
