"""How the ranks find each other and agree on the job, before any process group exists."""
