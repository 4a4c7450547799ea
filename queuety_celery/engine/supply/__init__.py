"""Handing out work. `replenish` asks `budget` how much may start, `cutting` what is next, and `offers` who is told."""
