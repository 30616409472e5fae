attention = packed_attention = None
