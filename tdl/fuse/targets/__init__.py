"""From LLVM IR to code that runs on a CPU or a GPU."""
