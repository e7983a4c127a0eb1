"""From gradients to weights: optimisers, task balancing and EMA."""
