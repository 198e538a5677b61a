"""`verify`: compares an exported or compiled artefact with eager."""
