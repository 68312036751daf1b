"""All that talks to Ray as a cluster: the embedded Ray, nodes, Tune, launchers and the upload."""
