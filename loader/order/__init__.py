"""Which row comes when: pure arithmetic on positions, with no file and no torch."""
