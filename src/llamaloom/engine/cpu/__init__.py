"""What only a CPU needs: the thread budget, its tuner, and the tiling of attention."""
