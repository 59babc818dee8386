"""Linear, norm, rotary and MLP layers, shared by the towers and the decoder."""
