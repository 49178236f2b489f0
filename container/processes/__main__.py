from mainstay.container.processes.launch import main

main()
