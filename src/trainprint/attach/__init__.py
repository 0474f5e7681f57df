"""Records a script that has never heard of trainprint. All of this runs in the script's own interpreter."""
