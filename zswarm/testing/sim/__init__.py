"""The real state machines on a virtual clock and network. One seed gives one history."""
