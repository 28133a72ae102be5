"""What the sections share: jobs, peers, interleaved timing and reports."""
