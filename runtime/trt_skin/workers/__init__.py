"""What is done to each image, and the threads and processes that do it."""
