"""XDMF, read with ElementTree and h5py."""
