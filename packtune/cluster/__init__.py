"""All that talks to Ray as a cluster: the embedded Ray, live nodes, Tune, Jobs and the upload."""
