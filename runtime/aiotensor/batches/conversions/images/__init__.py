"""`Image`: decoding, cropping, resizing and normalising."""
