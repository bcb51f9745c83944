//! A lock-free rate limiter.
