"""The methods that ship with calkit. They use its public names only, as any outside plugin would."""
