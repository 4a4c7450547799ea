"""Reading runs: their status and progress, why they stand still, their branches, and sums over all of them."""
