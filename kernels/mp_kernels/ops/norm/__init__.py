"""RMSNorm and LayerNorm computed in f32. LayerNorm is RMSNorm of the centred rows, plus a bias."""
