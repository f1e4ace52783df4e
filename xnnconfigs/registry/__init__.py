"""Which configs exist, in what order, and which of them a partitioner has switched on."""
