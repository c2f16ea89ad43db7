"""How much memory training takes, traced on fake tensors. It needs neither the weights nor a GPU."""
