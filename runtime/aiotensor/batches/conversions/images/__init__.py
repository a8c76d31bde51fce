"""`Image`, which decodes, crops, augments and normalises; and `Mask` and `Boxes`, which follow it."""
