"""The kernels. Each folder holds a family's headers, its planner and its README."""
