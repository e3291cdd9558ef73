"""What the host costs beside a fast device. It needs no GPU."""
