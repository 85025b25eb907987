"""The `Images` column: a source gives pictures, the geometry chooses windows, and the output writes them."""
