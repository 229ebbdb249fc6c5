"""The first layer, the masked head and their parts, as the papers state them."""
