"""What a reader explores: curves, maps, sampled prompts and described features. The report only draws them."""
