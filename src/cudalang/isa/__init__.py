"""The instruction table: what each GPU instruction takes, which targets have it, and its PTX."""
