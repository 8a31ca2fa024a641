"""Joins the ranks of a job with no MPI. Rank 0 relays their small messages over TCP, and NCCL carries their tensors."""
