"""`ernie plan`: which layouts fit a cluster, and which is likely to be the fastest."""
