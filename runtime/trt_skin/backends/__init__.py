"""What runs a bundle's graphs: `base` is the contract, and `select` opens a back end."""
