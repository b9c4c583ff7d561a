"""pipespan's Cython core. Nothing here is public: use `instrument` and `datapipes`."""
