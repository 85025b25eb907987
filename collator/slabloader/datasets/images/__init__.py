"""The `Images` column: a source gives pictures, the geometry chooses regions, and the engine renders them."""
