"""What a run stores: its folder, its checksums, and the migrations of older formats."""
