"""A vision projector: the mmproj file that turns images, and sometimes sound, into embeddings."""
