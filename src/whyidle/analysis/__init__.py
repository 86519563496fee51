"""Works out, with hindsight, where the time went."""
