"""Sources to uint8 images and labels, and augmentation."""
