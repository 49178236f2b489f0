from container.processes.launch import main

main()
