"""What a rank must save, besides its weights, to go on exactly: generators and positions in the data."""
