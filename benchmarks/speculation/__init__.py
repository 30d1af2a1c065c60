"""What speculation gains over plain decoding, and where its time goes."""
