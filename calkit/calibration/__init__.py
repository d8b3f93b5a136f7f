"""What every calibrator shares: fitting, predicting, saving and loading."""
