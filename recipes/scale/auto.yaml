# @package _global_
# The entry point replaces this with nightly or mini, and says which and why.
scale: auto
