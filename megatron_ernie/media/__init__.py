"""Reading and writing files of images, video and sound."""
