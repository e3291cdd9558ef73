"""What only a CPU needs: the thread budget and its tuner."""
